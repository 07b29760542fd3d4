"""What a long run over a file needs: several processes, batches that fit, and results that survive."""

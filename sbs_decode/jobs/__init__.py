"""What a run over a file needs: its inputs and model, several processes, and results that survive."""

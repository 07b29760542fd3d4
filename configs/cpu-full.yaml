# The diversity experiment of cpu.yaml on all 3,003 sentences. It takes hours, and resumes.
model: google-t5/t5-small
prefix: "translate English to French: "
out: ../runs/cpu-full
data:
  dataset: wmt/wmt14
  languages: en-fr
diversity:
  batch_size: 4

# WMT14 English-German in full: all 3,003 sentences, with t5-base. Not yet run on a GPU.
model: google-t5/t5-base
prefix: "translate English to German: "
out: ../runs/gpu-en-de
data:
  dataset: wmt/wmt14
  languages: en-de
estimation:
  sentences: 30
  reference_repetitions: 100
  other_strategies:
    systematic_beam: [1, 2, 3, 5, 10, 20, 50, 100, 250]
    conditional_poisson_beam: [1, 2, 3, 5, 10, 20, 50, 100, 250]

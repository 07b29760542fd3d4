# The published runs: WMT14 English-French with t5-small, sized for a laptop.
model: google-t5/t5-small
prefix: "translate English to French: "
out: ../runs/cpu
data:
  dataset: wmt/wmt14
  languages: en-fr
diversity:
  sentences: 200
  sizes: [5, 10, 20]
  temperatures: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]
  penalties: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]
  batch_size: 4
estimation:
  sentences: 30
  min_words: 15
  max_words: 20
  temperatures: [0.1, 0.2, 0.5]
  sizes: [1, 2, 3, 5, 10, 20, 50]
  repetitions: 10
  reference_size: 150
  reference_repetitions: 2

# The published runs that go further than cpu.yaml on fewer sentences.
model: google-t5/t5-small
prefix: "translate English to French: "
out: ../runs/cpu-detail
data:
  dataset: wmt/wmt14
  languages: en-fr
diversity:
  sentences: 60
  sizes: [10]
  temperatures: [0.2, 0.4, 0.6, 0.8]
  penalties: [0.4, 0.8]
  top_p: [0.4, 0.6, 0.8]
  epsilon: [0.01, 0.05, 0.2]
  batch_size: 8
estimation:
  lines: [1223, 2249, 2639] # the three that the run of cpu.yaml shows
  temperatures: [0.05, 0.1, 0.2, 0.5]
  sizes: [1, 3, 10, 30, 100]
  repetitions: 40
  reference_size: 300
  reference_repetitions: 2

# Both experiments in seconds, on the project's own sentences. Too small to show anything.
model: google-t5/t5-small
prefix: "translate English to French: "
out: ../runs/smoke
data:
  source: ../examples/sentences.en
  reference: ../examples/sentences.fr
diversity:
  sizes: [3, 5]
  temperatures: [0.2, 0.8]
  penalties: [0.2, 0.8]
  top_p: [0.5, 0.9]
  epsilon: [0.02, 0.2]
  batch_size: 4
estimation:
  sentences: 1
  min_words: 5
  max_words: 10
  temperatures: [0.2, 0.5]
  sizes: [1, 3, 10]
  repetitions: 10
  reference_size: 30
  reference_repetitions: 3
  other_strategies:
    systematic_beam: [10]

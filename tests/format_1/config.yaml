model: model
out: out
data: {source: source.txt, reference: reference.txt}
diversity: {sizes: [2, 3], temperatures: [1.0], penalties: [0.5], batch_size: 2}
estimation:
  sentences: 1
  min_words: 2
  max_words: 3
  temperatures: [0.5]
  sizes: [1, 3]
  repetitions: 3
  reference_size: 5
  reference_repetitions: 2
  other_strategies: {systematic_beam: [3], conditional_poisson_beam: [3]}

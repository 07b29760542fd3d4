"""The Gumbel tree, one selection step and the search loop. Nothing here needs more than torch."""

"""The Gumbel tree and the two ways to walk it. Nothing here needs more than torch and numpy."""

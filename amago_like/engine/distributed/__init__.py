"""What processes agree on: data-parallel ranks, and a learner with its actors."""

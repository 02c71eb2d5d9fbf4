"""Internal: the learner, which runs an algorithm's update on blocks of batches."""

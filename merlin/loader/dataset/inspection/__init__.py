"""What `merlin-loader inspect` says of a data set: a survey, and advice."""

"""What a person has said of a run's photos: the log of events, and the replay that gives the current answer."""

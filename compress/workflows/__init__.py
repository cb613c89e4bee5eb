"""What each command does, as functions: training, swapping, studies, searches and predictions."""

"""The linear probe: classifiers trained on a frozen backbone."""

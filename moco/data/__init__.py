"""From a user's files to batches on a device: layouts -> dataset -> decode -> pixels -> order, views -> feed."""

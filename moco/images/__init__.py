"""From one file to pixels, and from pixels to batches on a device: decode -> pixels -> order, views -> feed."""

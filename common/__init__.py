"""What any training program needs: launching, options, run folders and logs. Knows nothing of MoCo."""

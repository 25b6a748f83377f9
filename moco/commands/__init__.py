"""One module a command: flags in, a call, words out."""

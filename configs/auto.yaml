# Derives the recipe from the data and the device, and prints each setting with its reason. Flags still win.
auto: true

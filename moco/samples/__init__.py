"""From files to the table of samples: layouts fill it in, the split divides it, and a run stores it."""

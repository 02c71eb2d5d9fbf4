"""Ways to see a sweep. Each reads its record and its folder, and changes neither."""

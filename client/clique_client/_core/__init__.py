"""What every layer uses: errors, element types, threads and the process's own state."""

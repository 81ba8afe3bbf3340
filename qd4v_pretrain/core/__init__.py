"""What every command needs: errors, devices, processes, runs, settings and reports."""

"""What every study needs: settings, a run's folder, and faults told in one line."""

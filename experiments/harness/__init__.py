"""What every study needs: settings, loaded models, a run's folder, and faults told in one line."""

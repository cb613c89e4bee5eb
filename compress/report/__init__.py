"""Result files as tables and plots. Nothing here needs PyTorch."""

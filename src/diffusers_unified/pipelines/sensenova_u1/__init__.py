"""What is particular to SenseNova-U1: prompts, image sizes and the noise scale."""

"""What every exact function shares: checks of operands, running an operation, and receipts."""

"""PEFT adapters: from files as people publish them to the matrices that a device retains."""

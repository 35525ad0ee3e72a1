"""The sections `model`, `startup` and `serve`: language models beside llama.cpp and ik_llama.cpp."""

"""Text generation beside transformers, llama.cpp, CTranslate2 and OpenVINO GenAI."""

// Continues a prompt of token ids, printing each new id as it comes.
//
//   generate FOLDER ID...

#include <plait/generate/generator.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "usage: generate FOLDER ID...\n";
    return 2;
  }
  plait::TokenIds prompt;
  for (int i = 2; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  plait::Generator generator(argv[1]);
  plait::Request request = generator.submit(prompt, {.max_new_tokens = 20});
  for (plait::TokenIds tokens = request.next(); !tokens.empty(); tokens = request.next()) {
    for (const int32_t token : tokens) std::cout << token << ' ' << std::flush;
  }
  std::cout << "\nlog-probability " << request.wait().score << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}

// Translates a file of tokenised sentences with an encoder-decoder model, and no Python.
//
//   translate FOLDER VOCABULARY INPUT [OUTPUT [BATCH]]
//
// VOCABULARY has a token on each line, whose number from 0 is its id. INPUT has a sentence on each line, as tokens with
// spaces between. OUTPUT, by default predict.txt, gets the same. BATCH sentences, by default 16, run at a time.

#include <plait/generate/generator.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <fstream>
#include <iostream>
#include <optional>
#include <sstream>
#include <string>
#include <unordered_map>

namespace {

constexpr int64_t kMaxSourceTokens = 256;
constexpr int64_t kBeams = 4;

/// The lines of a UTF-8 file, with or without a byte order mark, that end in LF, CRLF or CR.
class Lines {
 public:
  explicit Lines(const std::string& path) : file_(path) {
    const int first = file_.peek();
    if (!file_) throw std::runtime_error("cannot read " + path);
    if (first >= 0xFE) throw std::runtime_error(path + " is not UTF-8 text; save it as UTF-8");
  }

  bool next(std::string& line) {
    if (file_.peek() == EOF) return false;
    line.clear();
    char byte = 0;
    while (file_.get(byte) && byte != '\n' && byte != '\r') line += byte;
    if (byte == '\r' && file_.peek() == '\n') file_.get();
    if (line.starts_with("\xEF\xBB\xBF") && at_start_) line.erase(0, 3);
    at_start_ = false;
    return true;
  }

 private:
  std::ifstream file_;
  bool at_start_ = true;
};

class Vocabulary {
 public:
  explicit Vocabulary(const std::string& path) {
    Lines lines(path);
    for (std::string token; lines.next(token);) {
      token.erase(token.find_last_not_of(" \t") + 1);
      ids_.emplace(token, tokens_.size());
      tokens_.push_back(token);
    }
    if (!ids_.contains("<unk>")) throw std::runtime_error(path + " has no line that is just <unk>");
  }

  plait::TokenIds encode(const std::string& sentence, int64_t limit) const {
    plait::TokenIds ids;
    std::istringstream words(sentence);
    for (std::string word; std::ssize(ids) < limit && words >> word;)
      ids.push_back(ids_.at(ids_.contains(word) ? word : "<unk>"));
    return ids;
  }

  std::string decode(const plait::TokenIds& ids) const {
    std::string sentence;
    for (const int32_t id : ids)
      sentence += (sentence.empty() ? "" : " ") + (id < std::ssize(tokens_) ? tokens_[id] : "<unk>");
    return sentence;
  }

 private:
  std::vector<std::string> tokens_;
  std::unordered_map<std::string, int32_t> ids_;
};

/// Returns the number of sentences.
int64_t translate(plait::Generator& generator, const Vocabulary& vocabulary, Lines& input, std::ostream& output,
                  int64_t batch) {
  const plait::TokenIds eos = generator.defaults().eos_token_id.value_or(plait::TokenIds());
  const int64_t limit = std::min(kMaxSourceTokens, generator.info().max_source_positions);
  const plait::GenerateOptions options{.num_beams = generator.defaults().num_beams.value_or(kBeams)};

  std::deque<std::optional<plait::Request>> pending;  // An empty line needs no request.
  const auto write_oldest = [&] {
    const auto& request = pending.front();
    plait::TokenIds tokens = request ? request->wait().tokens : plait::TokenIds();
    tokens.erase(std::ranges::find_first_of(tokens, eos), tokens.end());
    output << vocabulary.decode(tokens) << '\n';
    pending.pop_front();
  };
  int64_t sentences = 0;
  for (std::string line; input.next(line); ++sentences) {
    plait::TokenIds source = vocabulary.encode(line, limit - 1);
    source.push_back(eos.front());
    pending.push_back(source.size() > 1 ? std::optional(generator.submit(source, options)) : std::nullopt);
    // Several batches ahead, so that the engine has work while a long sentence holds up the output.
    if (std::ssize(pending) > 8 * batch) write_oldest();
  }
  while (!pending.empty()) write_oldest();
  return sentences;
}

}  // namespace

int main(int argc, char** argv) try {
  int32_t batch = 16;
  if (argc > 5) std::istringstream(argv[5]) >> batch;
  if (argc < 4 || argc > 6 || batch < 1) {
    std::cerr << "usage: translate FOLDER VOCABULARY INPUT [OUTPUT [BATCH]], where BATCH is 1 or more\n";
    return 2;
  }
  const std::string output_path = argc > 4 ? argv[4] : "predict.txt";
  const Vocabulary vocabulary(argv[2]);
  Lines input(argv[3]);
  for (const std::string path : {argv[2], argv[3]}) {
    if (std::error_code absent; std::filesystem::equivalent(path, output_path, absent)) {
      throw std::runtime_error("the output is the same file as " + path);
    }
  }
  plait::Generator generator(argv[1], {.max_batch_size = batch * kBeams});
  if (generator.info().max_source_positions == 0 ||
      generator.defaults().eos_token_id.value_or(plait::TokenIds()).empty()) {
    throw std::runtime_error("the model needs an encoder and an EOS token");
  }

  std::ofstream output(output_path);
  const auto start = std::chrono::steady_clock::now();
  const auto sentences = output ? translate(generator, vocabulary, input, output, batch) : 0;
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (!output.flush()) throw std::runtime_error("cannot write " + output_path);
  const double rate = static_cast<double>(sentences) / seconds;
  std::cout << sentences << " sentences, " << (sentences > 0 ? 1000 / rate : 0) << " ms each, " << rate
            << " sentences/s\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}

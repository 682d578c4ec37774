#pragma once

// What one rank does in a collective, in terms of slices of the data. It knows no sizes, addresses or transport.

#include <cstdint>
#include <span>
#include <vector>

namespace plait::comm {

enum class Where : uint8_t { input, output, scratch };
enum class Part : uint8_t { whole, first, second };

struct Slice {
  int index = 0;
  Part part = Part::whole;
};

/// One slice in a message.
struct Piece {
  Slice slice;
  Where from = Where::input;  // This rank's value so far.
  Where to = Where::output;   // Of a receive.
  bool completes = false;     // After this reduction, every rank has contributed.
  bool redundant = false;     // The receiver has it already.
};

/// A send goes to each of its peers. A receive combines its peers' values in order, and this rank may be among them.
struct Message {
  /// Whether peers may read this send where it lies, at any time before the call ends.
  bool can_be_lent(bool in_place) const {
    const Where from = pieces.front().from;
    const bool changes = overwritten && (from == Where::output || in_place);
    return pieces.size() == 1 && from != Where::scratch && !changes;
  }

  std::span<const int> peers;
  std::span<const Piece> pieces;
  /// Of a send: the same step receives into one of its slices, perhaps while a peer is reading it.
  bool overwritten = false;
};

/// Its sends read what earlier steps left. It has at most one message to and one from each peer, and each way they
/// hold no more slices than there are ranks.
struct Step {
  std::span<const Message> sends;
  std::span<const Message> receives;
};

class Schedule {
 public:
  Schedule(Schedule&&) = default;
  Schedule& operator=(Schedule&&) = default;
  ~Schedule() = default;

  /// Into how many slices the data is cut.
  int slices() const { return slices_; }
  std::span<const Step> steps() const { return steps_; }

 private:
  friend class Planner;
  explicit Schedule(int slices) : slices_(slices) {}

  int slices_;
  std::vector<Step> steps_;
  // What the spans point into.
  std::vector<Message> messages_;
  std::vector<int> peers_;
  std::vector<Piece> pieces_;
};

}  // namespace plait::comm

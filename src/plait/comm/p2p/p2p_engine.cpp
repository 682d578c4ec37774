#include "plait/comm/p2p/p2p_engine.h"

#include <algorithm>

#include "plait/comm/collective/call_layout.h"

namespace plait::comm {
namespace {

int source_of(const P2pBatch& batch) {
  const auto receive = std::ranges::find(batch.items, false, &P2pBatch::Item::sending);
  return receive != batch.items.end() ? receive->peer : kAnyRank;
}

}  // namespace

class P2pEngine::StartedBatch final : public WorkImpl {
 public:
  StartedBatch(P2pEngine& engine, std::shared_ptr<P2pBatch> batch, std::shared_ptr<void> owner)
      : engine_(engine), batch_(std::move(batch)), owner_(std::move(owner)) {}

  void wait() override {
    process_.require_this_one("work");
    engine_.await(*batch_, /*timed=*/true);
  }

  bool done() override {
    const std::scoped_lock lock(engine_.mutex_);
    return batch_->next() == nullptr || engine_.watchdog_.has_failed();
  }

  int source() override {
    const std::scoped_lock lock(engine_.mutex_);
    return source_of(*batch_);
  }

 private:
  Process process_;
  P2pEngine& engine_;
  std::shared_ptr<P2pBatch> batch_;
  std::shared_ptr<void> owner_;
};

P2pBatch P2pEngine::make_batch(std::span<const Send> sends, std::span<const Recv> recvs) const {
  P2pBatch batch;
  const auto add_item = [&](bool sending, const Input& elements, int peer, int64_t tag) {
    const char* name = sending ? "send" : "recv";
    check_elements(name, sending ? "the input" : "the output", elements);
    require((0 <= peer && peer < group_.size()) || (!sending && peer == kAnyRank), name, ": peer must be from 0 to ",
            group_.size() - 1, ", got ", peer);
    batch.items.push_back(
        {nullptr, sending, {const_cast<void*>(elements.data), elements.count, elements.dtype}, peer, tag});
  };
  for (const Send& send : sends) add_item(true, send.in, send.peer, send.tag);
  for (const Recv& recv : recvs) add_item(false, recv.out, recv.peer, recv.tag);
  return batch;
}

void P2pEngine::add(P2pBatch& batch) {
  const CallContext context{batch.name()};
  const std::scoped_lock lock(mutex_);
  watchdog_.check_before_call(context);
  for (P2pBatch::Item& item : batch.items) item.batch = &batch;
  watchdog_.guard([&] {
    matcher_.add(context, batch);
    matcher_.progress(context);
  });
}

void P2pEngine::run(P2pBatch& batch) {
  add(batch);
  try {
    await(batch, /*timed=*/true);
  } catch (...) {
    abandon();
    throw;
  }
}

int P2pEngine::run(std::span<const Send> sends, std::span<const Recv> recvs) {
  P2pBatch batch = make_batch(sends, recvs);
  run(batch);
  return source_of(batch);
}

std::shared_ptr<WorkImpl> P2pEngine::start(std::span<const Send> sends, std::span<const Recv> recvs,
                                           std::shared_ptr<void> owner) {
  const auto batch = std::make_shared<P2pBatch>(make_batch(sends, recvs));
  add(*batch);
  const std::scoped_lock lock(mutex_);
  background_batches_.push_back(batch);
  if (!thread_.joinable() && !stopped_) thread_ = std::thread(&P2pEngine::serve, this);
  changed_.notify_one();
  return std::make_shared<StartedBatch>(*this, batch, std::move(owner));
}

// Any progress starts a new wait, so the timeout bounds a stall rather than a long message.
void P2pEngine::await(P2pBatch& batch, bool timed) {
  const CallContext context{.name = batch.name(), .timed = timed};
  int64_t moves_seen = -1;
  bool done = false;
  const auto awaited = [&] {
    const std::scoped_lock lock(mutex_);
    if (!watchdog_.has_failed() && !stopped_) matcher_.progress(context);
    const P2pBatch::Item* next = batch.next();
    done = next == nullptr;
    return done || std::exchange(moves_seen, batch.moves) != batch.moves ? kNobody : next->peer;
  };
  const auto needs = [&](int rank) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(batch.items,
                               [&](const P2pBatch::Item& item) { return !item.done && item.peer == rank; });
  };
  try {
    while (!done) watchdog_.await(context, awaited, needs);
  } catch (const CommError&) {
    abandon();
    throw;
  }
}

/// Call this inside a catch block. Afterwards the caller may free its buffers.
void P2pEngine::abandon() {
  watchdog_.broadcast_current_exception();
  const std::scoped_lock lock(mutex_);  // Waits for any thread that is still copying.
}

void P2pEngine::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopped_ || !background_batches_.empty(); });
    if (background_batches_.empty()) return;
    const std::shared_ptr<P2pBatch> batch = background_batches_.front();
    lock.unlock();
    try {
      await(*batch, /*timed=*/false);
    } catch (...) {
      return abandon();
    }
    lock.lock();
    background_batches_.pop_front();
  }
}

void P2pEngine::stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_one();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

}  // namespace plait::comm

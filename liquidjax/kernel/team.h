// Threads that share out one network's work, when there are more cores than networks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "simd.h"

namespace kernel {

class Team {
 public:
  ~Team() { resize(1); }

  Size size() const { return 1 + helpers_.size(); }

  // The caller counts as one. If the system has no thread to give, the team stays smaller.
  void resize(Size threads) {
    if (threads < size()) dismiss();
    try {
      while (size() < threads) helpers_.emplace_back([this] { help(); });
    } catch (const std::system_error&) {
    }
  }

  // Calls `task(i)` for each i below `count`, in any order and on any thread.
  template <class Task>
  void run(Size count, const Task& task) {
    if (size() == 1 || count == 1) {
      for (Size i = 0; i < count; ++i) task(i);
      return;
    }
    task_ = &task;
    call_ = [](const void* task, Size i) { (*static_cast<const Task*>(task))(i); };
    count_ = unfinished_ = count;
    announce([&] { unclaimed_ = count; });
    work();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  std::vector<std::thread> helpers_;
  const void* task_ = nullptr;
  void (*call_)(const void*, Size) = nullptr;
  Size count_ = 0;
  std::atomic<Size> unclaimed_{0}, unfinished_{0};
  std::atomic<bool> is_dismissed_{false};
  std::mutex mutex_;
  std::condition_variable news_;

  template <class Change>
  void announce(Change change) {
    std::lock_guard lock(mutex_);
    change();
    news_.notify_all();
  }

  void dismiss() {
    announce([&] { is_dismissed_ = true; });
    for (std::thread& helper : helpers_) helper.join();
    helpers_.clear();
    is_dismissed_ = false;
  }

  void work() {
    for (Size left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(task_, count_ - left);
      --unfinished_;
    }
  }

  // The next tasks usually come sooner than a sleeping thread can wake, so it looks for a while.
  void help() {
    constexpr int kLooks = 1000;
    FlushToZero flush;
    auto has_news = [&] { return unclaimed_ > 0 || is_dismissed_; };
    while (!is_dismissed_) {
      work();
      for (int i = 0; i < kLooks && !has_news(); ++i) std::this_thread::yield();
      if (has_news()) continue;
      std::unique_lock lock(mutex_);
      news_.wait(lock, has_news);
    }
  }
};

}  // namespace kernel

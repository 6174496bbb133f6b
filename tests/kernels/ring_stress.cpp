// Runs a producer and a consumer concurrently on AudioRing and Playback, for ThreadSanitizer.
#include <cmath>
#include <thread>

#include "check.h"
#include "playback.h"

namespace {

using namespace duplexrt;

constexpr Count kCapacitySamples = 251;  // small and prime, so that blocks wrap at every offset
constexpr Count kBlockSamples = 96;
constexpr Count kFadeSamples = 8;  // a power of two, so that faded samples are exact
constexpr Count kTotalSamples = 200000;

// Writes `count` marker samples starting at `position`, and returns the number that the ring accepted.
template <class Ring>
Count write_markers(Ring& ring, Count position, Count count) {
  float block[kBlockSamples];
  fill_marker_samples(position, block, count);
  const Count transferred = ring.write(block, count);
  if (transferred == 0) std::this_thread::yield();
  return transferred;
}

void check_ring_preserves_order() {
  AudioRing ring(kCapacitySamples);
  Count attempted = 0;
  std::thread producer([&] {
    Random random(1);
    for (Count position = 0; position < kTotalSamples;) {
      const Count count = std::min(random.next_int(0, kBlockSamples), kTotalSamples - position);
      attempted += count;
      position += write_markers(ring, position, count);
      CHECK(ring.available_samples() >= 0 && ring.available_samples() <= kCapacitySamples);
    }
  });
  Random random(2);
  for (Count position = 0; position < kTotalSamples;) {
    float block[kBlockSamples];
    const Count transferred = ring.read(block, random.next_int(0, kBlockSamples));
    for (Count index = 0; index < transferred; ++index) CHECK(block[index] == get_marker_sample(position++));
    if (transferred == 0) std::this_thread::yield();
  }
  producer.join();
  CHECK(ring.available_samples() == 0 && ring.dropped_samples() == attempted - kTotalSamples);
}

bool is_faded_from(float sample, Count position) {
  const double level = double(sample) * kFadeSamples / get_marker_sample(position);
  return level >= 0 && level <= kFadeSamples && level == std::floor(level);
}

// The consumer's thread, which checks every block that it pulls.
class PlaybackConsumer {
 public:
  explicit PlaybackConsumer(Playback& playback) : playback_(playback), thread_([this] { run(); }) {}

  ~PlaybackConsumer() {
    is_stopped_ = true;
    thread_.join();
  }

  // Waits for a pull that started after this call. Each pull is long enough for a fade.
  void wait_for_pull() const {
    for (const Count target = pull_count_ + 2; pull_count_ < target;) std::this_thread::yield();
  }

  void drain() const {
    while (playback_.consumed_samples() < playback_.written_samples()) wait_for_pull();
    wait_for_pull();  // played_samples is updated last
  }

 private:
  void run() {
    for (Random random(3); !is_stopped_; ++pull_count_) {
      float block[kBlockSamples];
      const Count count = random.next_int(kFadeSamples, kBlockSamples);
      const Count start = playback_.consumed_samples(), played = playback_.played_samples();
      std::fill_n(block, count, NAN);
      playback_.pull(block, count);
      const Count filled = playback_.played_samples() - played, end = playback_.consumed_samples();
      CHECK(filled <= count && filled <= end - start);
      // A flush skips ahead once, so a sample belongs to the run from `start` or to the run up to `end`.
      Count index = 0;
      while (index < filled && is_faded_from(block[index], start + index)) ++index;
      for (; index < filled; ++index) CHECK(is_faded_from(block[index], end - filled + index));
      for (; index < count; ++index) CHECK(block[index] == 0);
      if (filled == 0) std::this_thread::yield();
    }
  }

  Playback& playback_;
  std::atomic<bool> is_stopped_{false};
  std::atomic<Count> pull_count_{0};
  std::thread thread_;
};

void check_playback_with_concurrent_control(bool should_flush) {
  Playback playback(kCapacitySamples, kFadeSamples);
  const PlaybackConsumer consumer(playback);
  Random random(4);
  for (Count position = 0; position < kTotalSamples;) {
    position += write_markers(playback, position, random.next_int(1, kBlockSamples));
    const Count action = random.next_int(0, 15);
    if (action == 0) playback.pause();
    if (action == 1 && should_flush) playback.flush();
    if (action == 2) playback.expect_more(random.next_int(0, 1));
    if (action > 8) playback.resume();
    CHECK(playback.consumed_samples() <= position && playback.underrun_samples() >= 0);
  }
  playback.resume();
  consumer.drain();
  CHECK((playback.played_samples() < playback.written_samples()) == should_flush);
}

void check_flush_then_resume_plays_only_new_audio() {
  Playback playback(kCapacitySamples, kFadeSamples);
  const PlaybackConsumer consumer(playback);
  for (Count round = 1; round <= 100; ++round) {
    playback.pause();
    consumer.wait_for_pull();
    CHECK(write_markers(playback, playback.written_samples(), kBlockSamples) == kBlockSamples);
    playback.flush();
    playback.resume();
    CHECK(write_markers(playback, playback.written_samples(), 20) == 20);
    consumer.drain();
    CHECK(playback.played_samples() == round * 20);
  }
}

}  // namespace

int main() {
  check_ring_preserves_order();
  check_playback_with_concurrent_control(false);
  check_playback_with_concurrent_control(true);
  check_flush_then_resume_plays_only_new_audio();
  std::puts("ok");
}

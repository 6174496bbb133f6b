// Runs the single-threaded kernels with heap buffers of exact size, so AddressSanitizer detects any overrun.
#include "check.h"
#include "flatten.h"
#include "kv_window.h"
#include "log_mel.h"
#include "overlap.h"
#include "ring.h"

namespace {

using namespace duplexrt;
using Floats = std::vector<float>;

Floats make_nan_buffer(Count count) { return Floats(count, NAN); }

Floats make_noise(Random& random, Count count) {
  Floats samples(count);
  for (float& sample : samples) sample = random.next_sample();
  return samples;
}

// Computes one frame's mel powers with a naive DFT.
std::vector<double> compute_mel_powers(const MelTables& tables, const Floats& samples, Count frame) {
  const Count last = Count(samples.size()) - 1;
  double power[201];
  for (int bin = 0; bin <= 200; ++bin) {
    double real = 0, imaginary = 0;
    for (int index = 0; index < 400; ++index) {
      const Count offset = last - std::abs(last - std::abs(frame * 160 + index - 200));
      const double sample = samples.at(offset) * (0.5 - 0.5 * std::cos(kPi * index / 200));
      real += sample * std::cos(kPi * index * bin / 200);
      imaginary += sample * std::sin(kPi * index * bin / 200);
    }
    power[bin] = real * real + imaginary * imaginary;
  }
  std::vector<double> mels;
  for (const MelFilter& filter : tables.filters) {
    double sum = 0;
    for (int index = 0; index < filter.bin_count; ++index) {
      sum += power[filter.first_bin + index] * tables.weights.at(filter.first_weight + index);
    }
    mels.push_back(sum);
  }
  return mels;
}

void check_log_mel(Random& random, Count count) {
  const Count bins = random.next_int(1, 200), frames = count_log_mel_frames(count);
  const MelTables tables{int(bins)};
  const Floats samples = make_noise(random, count);
  Floats out = make_nan_buffer(bins * frames);
  compute_log_mel(tables, samples.data(), count, out.data());
  for (float value : out) CHECK(std::isfinite(value));
  const double floor = *std::max_element(out.begin(), out.end()) - 2;
  for (Count frame : {Count(0), frames - 1}) {  // the two with the most reflection padding
    const std::vector<double> mels = compute_mel_powers(tables, samples, frame);
    for (Count mel = 0; mel < bins; ++mel) {
      const double expected = std::max(std::log10(std::max(mels[mel], 1e-10)) / 4 + 1, floor);
      CHECK(std::abs(out[mel * frames + frame] - expected) < 2e-4);
    }
  }
}

void check_half_conversion() {
  for (int bits = 0; bits < 65536; ++bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float value = to_float(Half{std::uint16_t(bits)});
    CHECK(std::signbit(value) == (bits >= 32768));
    if (exponent == 31) {
      CHECK(fraction ? std::isnan(value) : std::isinf(value));
    } else {
      CHECK(std::abs(value) == std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25));
    }
  }
}

template <class Element>
void check_flatten(Random& random, Element (*make_element)(std::uint16_t)) {
  const Count rows = random.next_int(1, 6), width = random.next_int(1, 40);
  std::vector<Element> table(rows * width);
  for (Element& element : table) element = make_element(std::uint16_t(random.next_int(0, 0x7bff)));
  std::vector<Count> ids(random.next_int(0, 12));
  for (Count& id : ids) id = random.next_int(kMediaId, rows - 1);
  const Count count = Count(ids.size()), media_rows = std::count(ids.begin(), ids.end(), kMediaId);
  const Floats media = make_noise(random, media_rows * width);
  Floats out = make_nan_buffer(count * width);
  validate_ids(ids.data(), count, rows, media_rows);
  flatten(table.data(), ids.data(), count, media.data(), width, out.data());
  for (Count index = 0, next_media = 0; index < count * width; ++index) {
    const Count id = ids[index / width];
    CHECK(out[index] == (id == kMediaId ? media[next_media++] : to_float(table[id * width + index % width])));
  }
}

void check_kv_window(Random& random) {
  const Count half = random.next_int(1, 10), max_units = random.next_int(1, 8);
  const CacheShape shape{random.next_int(1, 2), random.next_int(1, 3), random.next_int(11, 20), 2 * half};
  const Floats frequencies = make_noise(random, half);
  const Count heads = shape.layers * 2 * shape.heads;
  Floats cache = make_nan_buffer(heads * shape.capacity * shape.head_size);
  // Visits each element of a row with its expected value. A token is a phase; keys add their RoPE angle.
  const auto visit_row = [&](Count row, float token, auto visit) {
    for (Count head = 0; head < heads; ++head) {
      float* const elements = &cache[(head * shape.capacity + row) * shape.head_size];
      const double position = head / shape.heads % 2 == 0 ? row : 0;
      for (Count pair = 0; pair < half; ++pair) {
        const double angle = double(token) + head + pair + position * frequencies[pair];
        visit(elements[pair], std::cos(angle));
        visit(elements[half + pair], std::sin(angle));
      }
    }
  };
  KvWindow window(cache.data(), shape, frequencies, max_units);
  Floats tokens;
  const auto write_tokens = [&](Count count) {
    const auto oldest = tokens.begin() + window.pinned_length();
    tokens.erase(oldest, oldest + window.evict_to_fit(count));
    CHECK(window.unit_count() <= max_units);
    for (float token : make_noise(random, count)) {
      visit_row(Count(tokens.size()), token, [](float& actual, double value) { actual = float(value); });
      tokens.push_back(token);
    }
    window.advance(count);
  };
  write_tokens(random.next_int(0, 3));
  window.pin_prefix();
  for (int unit = 0; unit < 12; ++unit) {
    write_tokens(random.next_int(0, 4));
    write_tokens(random.next_int(0, 4));
    CHECK(window.length() == Count(tokens.size()));
    for (Count row = 0; row < window.length(); ++row) {
      visit_row(row, tokens[row], [](float actual, double value) { CHECK(std::abs(actual - value) < 1e-5); });
    }
    tokens.resize(random.next_int(window.closed_length(), window.length()));
    window.rollback(Count(tokens.size()));
    window.close_unit();
  }
}

void check_history(Random& random) {
  const Count capacity = random.next_int(1, 40);
  AudioHistory history(capacity);
  for (Count step = 0, end = 0; step < 20; ++step) {
    Floats in(random.next_int(0, 2 * capacity));
    fill_marker_samples(end, in.data(), Count(in.size()));
    history.append(in.data(), Count(in.size()));
    end += Count(in.size());
    const Count start = random.next_int(end > capacity ? end - capacity : -20, end);
    const Count count = random.next_int(0, end - start);
    Floats out = make_nan_buffer(count);
    history.read_window(start, out.data(), count);
    for (Count offset = start; offset < start + count; ++offset)
      CHECK(out[offset - start] == (offset < 0 ? 0 : get_marker_sample(offset)));
  }
}

// The decoder copies one channel to each sample of a hop, so the output must equal the input.
void check_overlap(Random& random) {
  const Count channels = random.next_int(1, 4), hop = random.next_int(1, 6);
  const Count left = random.next_int(0, 4), right = random.next_int(0, 4);
  const Count new_frames = random.next_int(1, 5), max_push_frames = random.next_int(1, 5);
  const Count crossfade = random.next_int(0, 1) * random.next_int(0, hop * right);
  OverlapDecoder decoder(
      {channels, hop, left, right, crossfade, left + right + new_frames + max_push_frames - 1});
  const auto get_value = [](Count channel, Count frame) {
    return get_marker_sample(frame * 4 + channel) / 1024;
  };
  Count pushed = 0, emitted = 0;
  const auto drain_decoder = [&] {
    while (const Count width = decoder.plan_window(new_frames)) {
      Floats window = make_nan_buffer(channels * width), decoded(width * hop);
      decoder.gather_window(window.data());
      for (Count offset = 0; offset < width * hop; ++offset)
        decoded[offset] = window[offset % hop % channels * width + offset / hop];
      Floats out = make_nan_buffer(decoder.planned_samples());
      decoder.emit(decoded.data(), width * hop, out.data());
      for (float sample : out) {
        const float expected = get_value(emitted % hop % channels, emitted / hop);
        // The halves of a Hamming window do not add up to one.
        CHECK(crossfade ? sample * sample <= 1.21f * expected * expected : sample == expected);
        ++emitted;
      }
    }
  };
  for (int step = 0; step < 30; ++step) {
    const Count count = random.next_int(0, max_push_frames);
    Floats frames(channels * count);
    for (Count offset = 0; offset < channels * count; ++offset)
      frames[offset] = get_value(offset / count, pushed + offset % count);
    decoder.push(frames.data(), count);
    pushed += count;
    drain_decoder();
  }
  decoder.finish();
  drain_decoder();
  CHECK(emitted == pushed * hop);
}

}  // namespace

int main() {
  Random random(1);
  // The shortest input, and lengths around a multiple of the hop and of the SIMD lane count.
  for (Count count : {201, 319, 320, 1279, 1280, 1440, 2599, 2600}) check_log_mel(random, count);
  check_half_conversion();
  for (int round = 0; round < 100; ++round) {
    check_flatten<Half>(random, [](std::uint16_t bits) { return Half{bits}; });
    check_flatten<float>(random, [](std::uint16_t bits) { return float(bits); });
    check_kv_window(random);
    check_history(random);
    check_overlap(random);
  }
  std::puts("ok");
}

#include "text/grammar/grammar.h"

#include <grammar_functor.h>
#include <json_schema_converter.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <array>
#include <bitset>
#include <chrono>
#include <ctime>
#include <mutex>
#include <unordered_set>

#include "base/error.h"

namespace dunlin::grammar {
namespace {

constexpr int64_t kCacheBytes = int64_t{192} << 20;
constexpr size_t kMaxVettedSources = 4096;

// Compiling tries the vocabulary in every state. That ends early, except in a state that takes most letters.
constexpr size_t kMaxStates = 100'000;
constexpr size_t kMaxOpenStates = 300;
constexpr size_t kLettersOfAnOpenState = 16;

// An ambiguous grammar can get slower with every token, and all replies wait for its masks.
constexpr std::chrono::milliseconds kMaxMaskTime{500};

// XGrammar warns of what it ignores in a source.
thread_local std::string first_warning;

std::chrono::nanoseconds thread_time() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

template <class Work>
auto with_errors(Work work) {
  try {
    return work();
  } catch (const std::exception& error) {
    fail("{:.400}", error.what());
  }
}

xgrammar::Grammar parse(const GrammarSource& source, const xgrammar::TokenizerInfo& tokens) {
  if (source.notation == GrammarSource::Notation::kEbnf) return xgrammar::Grammar::FromEBNF(source.text);
  auto result = xgrammar::Grammar::FromStructuralTag(source.text, tokens);
  if (result.index() == 1) std::visit([](const auto& error) { throw Error(error.what()); }, std::get<1>(result));
  return std::get<0>(result);
}

template <class Edges>
size_t count_letters(const Edges& edges) {
  std::bitset<128> letters;
  for (const auto& edge : edges) {
    if (!edge.IsCharRange()) continue;
    for (int byte = std::max<int>(edge.min, 'a'); byte <= std::min<int>(edge.max, 'z'); ++byte) letters.set(byte);
  }
  return letters.count();
}

// Refuses a source that XGrammar would follow only in part, or take too long over.
void vet(const GrammarSource& source, const xgrammar::TokenizerInfo& tokens) {
  first_warning.clear();
  const xgrammar::Grammar grammar = xgrammar::GrammarOptimizer::Apply(parse(source, tokens));
  if (!first_warning.empty()) fail("a part cannot be enforced: {}", first_warning);
  const auto& automaton = grammar->complete_fsm;
  size_t states = 0;
  size_t open_states = 0;
  for (int state = 0; state < automaton.NumStates(); ++state) {
    const auto edges = automaton.GetEdges(state);
    states += std::any_of(edges.begin(), edges.end(), [](const auto& edge) { return edge.IsCharRange(); });
    open_states += count_letters(edges) >= kLettersOfAnOpenState;
  }
  if (states > kMaxStates) fail("its grammar has {} states, and the limit is {}", states, kMaxStates);
  if (open_states > kMaxOpenStates) {
    fail("its grammar has {} states that take most letters, and the limit is {}. Use fewer counted repeats in patterns",
         open_states, kMaxOpenStates);
  }
}

}  // namespace

struct CompiledGrammar {
  xgrammar::CompiledGrammar rules;  // which keep the tokens' texts alive
  std::optional<LengthPlan> lengths;
};

struct GrammarCompiler::State {
  explicit State(const std::vector<std::string>& texts)
      : tokens(texts, xgrammar::VocabType::RAW, std::nullopt, std::vector<int32_t>()),
        compiler(tokens, /*max_threads=*/1, /*cache_enabled=*/true, kCacheBytes) {}

  void vet_once(const GrammarSource& source) {
    const size_t hash = std::hash<std::string>()(source.text) + static_cast<size_t>(source.notation);
    if (const std::lock_guard lock(mutex); vetted.contains(hash)) return;
    vet(source, tokens);
    const std::lock_guard lock(mutex);
    if (vetted.size() == kMaxVettedSources) vetted.clear();
    vetted.insert(hash);
  }

  std::optional<LengthPlan> plan_lengths(const LengthLimits& limits) {
    if (std::ranges::all_of(limits.all, [](Count limit) { return limit == Count{}; })) return std::nullopt;
    const std::lock_guard lock(mutex);
    std::shared_ptr<const TokenLengths>& lengths = token_lengths.at(static_cast<size_t>(limits.quoting));
    if (!lengths) lengths = std::make_shared<TokenLengths>(tokens.GetDecodedVocab(), limits.quoting);
    return LengthPlan(limits, lengths);
  }

  xgrammar::TokenizerInfo tokens;
  xgrammar::GrammarCompiler compiler;
  std::mutex mutex;
  std::unordered_set<size_t> vetted;
  std::array<std::shared_ptr<const TokenLengths>, 3> token_lengths;  // by Quoting
};

GrammarCompiler::GrammarCompiler(const std::vector<std::string>& tokens) : state_(std::make_unique<State>(tokens)) {}
GrammarCompiler::~GrammarCompiler() = default;

Grammar GrammarCompiler::compile(const GrammarSource& source) const {
  return with_errors([&] {
    state_->vet_once(source);
    const bool is_ebnf = source.notation == GrammarSource::Notation::kEbnf;
    return std::make_shared<const CompiledGrammar>(
        is_ebnf ? state_->compiler.CompileGrammar(source.text) : state_->compiler.CompileStructuralTag(source.text),
        state_->plan_lengths(source.lengths));
  });
}

Matcher::Matcher(const Grammar& grammar)
    : grammar_(grammar), matcher_(std::make_unique<xgrammar::GrammarMatcher>(grammar->rules)) {
  if (!grammar->lengths) return;
  lengths_.emplace(*grammar->lengths, [&matcher = *matcher_](const std::string& text) {
    const bool accepted = matcher.AcceptString(text);
    if (accepted) matcher.Rollback();
    return accepted;
  });
}

Matcher::~Matcher() = default;

void Matcher::fill(std::span<uint32_t> allowed) {
  int64_t words = std::ssize(allowed);
  DLTensor mask{
      .data = allowed.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
  const auto start = thread_time();
  with_errors([&] {
    do {
      matcher_->FillNextTokenBitmask(&mask);
    } while (lengths_ && !lengths_->restrict(TokenMask(allowed)));
  });
  if (thread_time() - start > kMaxMaskTime) {
    fail("The grammar took more than {} ms for one token. Make it less ambiguous.", kMaxMaskTime.count());
  }
}

bool Matcher::accept(TokenId token) {
  return with_errors([&] {
    if (!lengths_) return matcher_->AcceptToken(token);
    const LengthCounter::Step step = lengths_->step(token);
    const bool accepted =
        step.signed_text.empty() ? matcher_->AcceptToken(token) : matcher_->AcceptString(step.signed_text);
    if (accepted) lengths_->advance(step);
    return accepted;
  });
}

bool Matcher::is_complete() const { return matcher_->IsCompleted() && (!lengths_ || lengths_->may_end()); }

std::string integer_range_regex(int64_t first, int64_t last) { return xgrammar::GenerateRangeRegex(first, last); }

std::optional<std::string> decimal_range_regex(Bound low, Bound high) {
  std::string regex = xgrammar::GenerateFloatRangeRegex(low.value, high.value, low.excluded, high.excluded);
  return regex == "^()$" ? std::nullopt : std::optional(std::move(regex));
}

}  // namespace dunlin::grammar

// XGRAMMAR_LOG_CUSTOMIZE asks for these two.
void xgrammar::LogFatalImpl(const std::string& /*file*/, int /*lineno*/, const std::string& message) {
  throw dunlin::Error(message);
}

void xgrammar::LogMessageImpl(const std::string& /*file*/, int /*lineno*/, int /*level*/, const std::string& message) {
  if (dunlin::grammar::first_warning.empty()) dunlin::grammar::first_warning = message;
}

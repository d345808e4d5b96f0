// Checks the codecs that the arguments name, and PowerSGD, on each instruction set of this host.
#include <sanitizer/common_interface_defs.h>

#include <cstdio>
#include <cstdlib>

#include "support.h"

namespace gradwire {
namespace {

char current_case[256];

void PrintCase() { std::fprintf(stderr, "The case was: %s\n", current_case); }

std::vector<InstructionSet> SupportedSets() {
  std::vector<InstructionSet> sets;
  for (const std::string name : {"portable", "avx2", "avx512"}) {
    setenv("GRADWIRE_SIMD", name.c_str(), 1);
    const InstructionSet set = ChooseInstructionSet();
    std::printf("%s: %s\n", name.c_str(), name == set.name ? "checked" : "not on this processor");
    if (name == set.name) sets.push_back(set);
  }
  return sets;
}

}  // namespace

void Describe(const std::string& description) {
  std::snprintf(current_case, sizeof current_case, "%s", description.c_str());
}

void Require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "It is not true that %s.\n", claim);
  PrintCase();
  std::_Exit(1);
}

}  // namespace gradwire

int main(int count, char** arguments) {
  using namespace gradwire;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  __sanitizer_set_death_callback(PrintCase);
  Require(count > 1, "the arguments name some codecs");
  const std::vector<InstructionSet> sets = SupportedSets();
  try {
    for (int i = 1; i < count; ++i) {
      std::printf("%s: %zu cases\n", arguments[i], CheckCodec(arguments[i], sets));
    }
    std::printf("powersgd: %zu cases\n", CheckLowRank(sets));
    std::printf("rows: %zu cases\n", CheckRows(sets.back()));
    std::printf("resampling: %zu cases\n", CheckResampling());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    Require(false, "only a damaged payload makes a kernel throw");
  }
}

// A stub of csrc/ for the loader tests: the same layout, compiled in a second.
#pragma once

constexpr int kAnswer = 42;

// Forwards a released path.

#ifndef KEEL_GUARDS_RANKS_H_
#define KEEL_GUARDS_RANKS_H_

#include "guards/buffer.h"          // IWYU pragma: export
#include "guards/internal/ranks.h"  // IWYU pragma: export

#endif  // KEEL_GUARDS_RANKS_H_

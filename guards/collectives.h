// Forwards a released path.

#ifndef KEEL_GUARDS_COLLECTIVES_H_
#define KEEL_GUARDS_COLLECTIVES_H_

#include "guards/internal/collectives.h"  // IWYU pragma: export

#endif  // KEEL_GUARDS_COLLECTIVES_H_

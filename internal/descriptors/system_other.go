//go:build !unix

package descriptors

import "math"

// These systems have no limit that clients could reach.
func fileLimit() int { return math.MaxInt32 }

func lowestFree() int { return 0 }

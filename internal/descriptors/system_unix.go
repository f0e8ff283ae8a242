//go:build unix

package descriptors

import (
	"errors"
	"math"
	"os"
	"syscall"
)

// fileLimit is read each time, because an operator can change it while the process runs.
func fileLimit() int {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return math.MaxInt32
	}
	return int(min(limit.Cur, math.MaxInt32))
}

// lowestFree returns the descriptor that the process would be given next, or the limit if it
// would be given none.
func lowestFree() int {
	fd, err := syscall.Open(os.DevNull, syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
	if errors.Is(err, syscall.EMFILE) {
		return fileLimit()
	}
	if err != nil {
		return 0
	}
	_ = syscall.Close(fd)
	return fd
}

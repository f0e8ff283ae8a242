package descriptors

import (
	"os"
	"sync"
)

// maxSpares is how many descriptors are held open only to be given up.
const maxSpares = 16

var spares struct {
	sync.Mutex
	files []*os.File
}

// Open calls open, which needs a descriptor for etcd or the mirror. If the process has none left,
// it gives up a spare first. Should a client be quicker to take that, it calls open again.
func Open[T any](open func() (T, error)) (T, error) {
	defer KeepSpares()
	if exhausted() {
		giveUpSpare()
	}
	for {
		opened, err := open()
		if err == nil || !exhausted() || !giveUpSpare() {
			return opened, err
		}
	}
}

func exhausted() bool { return lowestFree() >= fileLimit() }

// KeepSpares opens the spares that are missing, as far as the limit allows.
func KeepSpares() {
	spares.Lock()
	defer spares.Unlock()
	for len(spares.files) < maxSpares {
		file, err := os.Open(os.DevNull)
		if err != nil {
			return
		}
		spares.files = append(spares.files, file)
	}
}

func giveUpSpare() (hadOne bool) {
	spares.Lock()
	defer spares.Unlock()
	last := len(spares.files) - 1
	if last < 0 {
		return false
	}
	_ = spares.files[last].Close()
	spares.files = spares.files[:last]
	return true
}

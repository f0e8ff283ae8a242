package mirror

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"

	"github.com/caddyetcd/caddy-etcd/internal/descriptors"
)

const scratchPrefix = "etcd-mirror-"

// A scratch is a private directory for one store. Its lock tells the leftovers
// of a dead process from the store of a live one that shares the parent.
type scratch struct {
	dir  string
	lock *fileutil.LockedFile
}

func newScratch(parent string) (*scratch, error) {
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	for _, dir := range scratchesIn(parent) {
		if isKept(dir) {
			continue
		}
		// Its process may have kept it just now.
		if leftover, err := lockScratch(dir); err == nil && isKept(dir) {
			_ = leftover.lock.Close()
		} else if err == nil {
			_ = leftover.remove()
		}
	}
	dir, err := os.MkdirTemp(parent, scratchPrefix)
	if err != nil {
		return nil, err
	}
	return lockScratch(dir)
}

func scratchesIn(parent string) (dirs []string) {
	entries, _ := os.ReadDir(parent) // Making a store there reports what is wrong.
	for _, entry := range entries {
		if entry.IsDir() && strings.HasPrefix(entry.Name(), scratchPrefix) {
			dirs = append(dirs, filepath.Join(parent, entry.Name()))
		}
	}
	return dirs
}

func isKept(dir string) bool { return fileutil.Exist(filepath.Join(dir, manifestName)) }

func lockScratch(dir string) (*scratch, error) {
	lock, err := descriptors.Open(func() (*fileutil.LockedFile, error) {
		return fileutil.TryLockFile(filepath.Join(dir, "lock"), os.O_WRONLY|os.O_CREATE, fileutil.PrivateFileMode)
	})
	if err != nil {
		return nil, err
	}
	return &scratch{dir, lock}, nil
}

func (s *scratch) file() string { return filepath.Join(s.dir, "mirror.db") }

func (s *scratch) remove() error {
	return errors.Join(s.lock.Close(), os.RemoveAll(s.dir))
}

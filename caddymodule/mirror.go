package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/lease"
)

const (
	defaultMirrorCheck = 5 * time.Minute
	minMirrorCheck     = 100 * time.Millisecond
	// defaultMaxHistorySize is the size to which etcd holds its own database by default.
	defaultMaxHistorySize = 2 << 30
)

// checkMirror is check for the options of the mirror.
func (c *Cluster) checkMirror() error {
	switch {
	case c.MirrorCheck > 0 && time.Duration(c.MirrorCheck) < minMirrorCheck:
		return fmt.Errorf("mirror_check must be at least %s", minMirrorCheck)
	case c.MaxHistorySize != 0 && c.History == 0:
		return errors.New("max_history_size needs history")
	}
	return notNegative(map[string]int64{"max_lag": int64(c.MaxLag), "history": int64(c.History), "max_history_size": int64(c.MaxHistorySize)})
}

// mirrorSettings is for a cluster whose other options are expanded, and whose files go under home.
func (c *Cluster) mirrorSettings(home string) (mirror.Settings, error) {
	err := expand("mirror_prefix", &c.MirrorPrefix)
	if err == nil && c.Leases == leasesStrict {
		err = c.mirrors("leases strict", lease.OwnerPrefix)
	}
	if err == nil && c.Standby != nil && c.MirrorPrefix != "" {
		err = errors.New("standby does not go with mirror_prefix: a member holds every key, and its promotion needs keys under /_etcd/")
	}
	return mirror.Settings{
		Prefix: c.MirrorPrefix, Keep: c.MirrorKeep, Name: c.name,
		Dir: cmp.Or(c.MirrorDir, filepath.Join(home, "mirror")), MaxLag: time.Duration(c.MaxLag),
		History: time.Duration(c.History), HistorySize: int64(cmp.Or(c.MaxHistorySize, defaultMaxHistorySize)),
		Check: max(0, cmp.Or(time.Duration(c.MirrorCheck), defaultMirrorCheck)),
	}, err
}

// mirrors returns nil if the mirror is to have the keys under a prefix, which a feature needs.
func (c *Cluster) mirrors(feature, prefix string) error {
	if strings.HasPrefix(prefix, c.MirrorPrefix) {
		return nil
	}
	return fmt.Errorf("%s needs the keys under %q, which are not all within the mirror_prefix %q of etcd %q; widen that, or give it a cluster block of its own",
		feature, prefix, c.MirrorPrefix, c.name)
}

package mirror

import (
	"context"
	"fmt"
	"time"

	"github.com/coreos/go-semver/semver"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A watch of one prefix hears nothing of writes elsewhere. The mirror learns that it has come
// further only from etcd's answer to a progress request, which follows all earlier events on the
// stream. It asks at once for whoever waits, and otherwise every unaskedPace while the cluster's
// revision is moving. etcd drops a request while the watch is behind, so that is repeated after progressPace.
const (
	progressPace = 100 * time.Millisecond
	unaskedPace  = 250 * time.Millisecond
)

// askForProgress runs until the session ends.
func (s *session) askForProgress() error {
	for seen, wait := int64(0), time.Duration(0); s.wanted.Wait(s.ctx, wait); {
		served := s.refreshing.Swap(new(make(chan struct{})))
		answered := s.progressed.Next()
		s.feed.requestProgress()
		select {
		case <-answered:
			wait = time.Hour
		case <-time.After(progressPace):
			wait = 0
		case <-s.ctx.Done():
		}
		close(*served)
		if now := s.applied.Load(); now != seen || now < s.Floor() {
			seen, wait = now, min(wait, unaskedPace)
		}
	}
	return nil
}

// Refresh waits briefly for a mirror of one prefix to learn etcd's present revision. A mirror of
// all keys hears of each anyway.
func (m *Mirror) Refresh(ctx context.Context) {
	s := m.live.Load()
	if s == nil || s.prefix == "" {
		return
	}
	served := s.refreshing.Load()
	s.wanted.Ring()
	ctx, cancel := wake.Briefly(ctx, 2*progressPace)
	defer cancel()
	select {
	case <-*served:
	case <-ctx.Done():
	}
}

// soundProgress has, for the releases of etcd where it matters, the first whose answer to a progress
// request neither overtakes events nor fails to come.
var soundProgress = map[int64]semver.Version{4: {Major: 3, Minor: 4, Patch: 31}, 5: {Major: 3, Minor: 5, Patch: 13}}

// checkProgress refuses an upstream on whose progress a mirror of one prefix could not rely.
func (s *session) checkProgress() error {
	ctx, cancel := context.WithTimeout(s.ctx, headTimeout)
	defer cancel()
	if merges, err := mergesWatches(ctx, s.link, s.prefix); err != nil {
		return err
	} else if merges {
		return fmt.Errorf("%w: mirror_prefix needs answers to progress requests, which grpc-proxy does not give", errUnsuitable)
	}
	// Only later releases keep their status from other users than root.
	status, _ := s.up.Status(ctx)
	if release, err := semver.NewVersion(status.GetVersion()); err == nil && release.Major == 3 && release.LessThan(soundProgress[release.Minor]) {
		if _, proxied := s.up.Started(ctx); !proxied {
			return fmt.Errorf("%w: mirror_prefix needs etcd %s or later, as the progress that %s reports cannot be relied on", errUnsuitable, soundProgress[release.Minor], release)
		}
	}
	return ctx.Err()
}

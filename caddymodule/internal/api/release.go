package api

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coreos/go-semver/semver"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// releaseLifetime is how long a release is used before etcd is asked again.
	releaseLifetime = time.Second
	// firstReleaseWait bounds that question while no release is known, and
	// releaseWait when there is one to fall back on.
	firstReleaseWait = 2 * time.Second
	releaseWait      = 250 * time.Millisecond
)

// A releaseCache knows which release of etcd, such as 3.5, is upstream, for the
// few answers of the proxy's own that depend on it. The zero value is ready.
//
// The call that finds the release too old asks etcd, so an idle handler costs
// etcd nothing, and the first call after an upgrade already sees it. Calls that
// come meanwhile go on with the last release, and wait only if there is none.
type releaseCache struct {
	known atomic.Pointer[semver.Version]

	// mu is held during a question, and guards expires.
	mu      sync.Mutex
	expires time.Time
}

// before reports whether etcd is older than release. An etcd that has never
// told its version is taken to be new.
func (c *releaseCache) before(up *upstream.Upstream, release semver.Version) bool {
	if fault := up.Fault(); fault == nil || errors.Is(fault, rpctypes.ErrNoLeader) {
		c.refresh(func(ctx context.Context) (*semver.Version, error) { return askRelease(ctx, up) })
	}
	known := c.known.Load()
	return known != nil && known.LessThan(release)
}

func (c *releaseCache) refresh(ask func(context.Context) (*semver.Version, error)) {
	wait := releaseWait
	if c.known.Load() == nil {
		wait = firstReleaseWait
		c.mu.Lock()
	} else if !c.mu.TryLock() {
		return
	}
	defer c.mu.Unlock()
	if time.Now().Before(c.expires) {
		return
	}
	// The answer is for all callers, so it does not end with this one's context.
	ctx, cancel := context.WithTimeout(context.Background(), wait)
	defer cancel()
	if release, err := ask(ctx); err == nil {
		c.known.Store(release)
	}
	c.expires = time.Now().Add(releaseLifetime)
}

// askRelease leaves out the patch, so that 3.6.0-rc.1 is not before 3.6.
func askRelease(ctx context.Context, up *upstream.Upstream) (*semver.Version, error) {
	text, err := askVersion(ctx, up)
	if err != nil {
		return nil, err
	}
	full, err := semver.NewVersion(text)
	if err != nil {
		return nil, err
	}
	return &semver.Version{Major: full.Major, Minor: full.Minor}, nil
}

// askVersion prefers Status, which needs no new connection and so reaches the
// member in use. /version needs neither a login nor a leader.
func askVersion(ctx context.Context, up *upstream.Upstream) (string, error) {
	if resp, err := pb.NewMaintenanceClient(up.Own()).Status(ctx, &pb.StatusRequest{}); err == nil {
		return resp.Version, nil
	}
	page, err := up.Version(ctx, nil)
	if err != nil {
		return "", err
	}
	var versions version.Versions
	err = json.Unmarshal(page, &versions)
	return versions.Server, err
}

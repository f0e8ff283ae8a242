package mirror

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// spareDisk is how much larger than it needs to be the store's file may stay.
	spareDisk = 32 << 20
	// A file's need is the most that it held in the last usageSamples, usageInterval apart.
	usageSamples  = 5
	usageInterval = time.Second
	// After an attempt to shrink the file, the next waits for this multiple of its time.
	shrinkRest = 10
)

// giveDiskBack shrinks the store's file whenever that has become too large, until the
// session ends. Such a file never shrinks by itself.
//
// Free pages are not enough of a reason: every compaction leaves some, and the writes until
// the next fill them again. But etcd's file goes through the same, so the mirror's is too
// large when it is larger than etcd's, which happens when the operator defragments.
func (s *session) giveDiskBack() error {
	var used []int64
	for wake.Sleep(s.ctx, usageInterval) {
		store := s.readable.Load()
		size, inUse, err := store.usage()
		if err != nil {
			return err
		}
		if used = append(used, inUse); len(used) < usageSamples {
			continue
		}
		need := slices.Max(used)
		if used = used[1:]; size <= need+spareDisk || !s.isLive() {
			continue
		}
		used = nil
		allowed, err := s.etcdSize()
		// Some releases tell only root. And a store with other contents than etcd's has other needs.
		if err != nil || s.prefix != "" || store.outlastsEtcd() {
			allowed = 2 * need
		}
		if size <= allowed+spareDisk {
			continue
		}
		began := time.Now()
		if err := s.shrink(store); err == nil {
			s.log.Info("shrank the mirror's file", zap.Int64("from_bytes", size), zap.Duration("took", time.Since(began)))
		} else if s.ctx.Err() == nil {
			s.log.Warn("cannot shrink the mirror's file now", zap.Error(err))
		}
		wake.Sleep(s.ctx, shrinkRest*time.Since(began))
	}
	return nil
}

// shrink replaces the store with a copy. The old one serves until that has nearly caught up,
// whereas defragmenting it in place would stop every watch for the length of the copy.
func (s *session) shrink(old *Store) error {
	fresh, err := old.copyTo(s.ctx, s.settings.Load().Dir)
	if err != nil {
		return err
	}
	// The second round has only what was written during the first.
	for range 2 {
		if err := fresh.catchUp(old); err != nil {
			return errors.Join(err, fresh.Close())
		}
	}
	err = s.locked(func() error {
		err := fresh.catchUp(old)
		if err == nil && old.Compacted() > fresh.Compacted() {
			err = fresh.Compact(old.Compacted())
		}
		if err == nil {
			fresh.horizon.Store(old.Horizon())
			s.use(fresh)
			s.publish(serving)
		}
		return err
	})
	if err != nil {
		return errors.Join(err, fresh.Close())
	}
	return old.Close()
}

// etcdSize is the size of the member's database file, and so of a snapshot.
func (s *session) etcdSize() (int64, error) {
	ctx, cancel := context.WithTimeout(s.ctx, headTimeout)
	defer cancel()
	resp, err := s.up.Status(ctx)
	return resp.GetDbSize(), err
}

package discovery

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	resolveInterval = 250 * time.Millisecond
	// maxResolveInterval spaces out tries at a service that is down, or a token
	// that is gone.
	maxResolveInterval = 4 * time.Second

	memoryFormat = 1
)

// A Memory keeps one value across restarts. Load returns fs.ErrNotExist if there
// is none.
type Memory interface {
	Load(context.Context) ([]byte, error)
	Store(context.Context, []byte) error
}

// remembered is the stored format: the members as they were last seen.
type remembered struct {
	Format     int      `json:"format"`
	ClientURLs []string `json:"client_urls"`
	PeerURLs   []string `json:"peer_urls"`
}

// A Resolver finds a cluster's client URLs, and remembers them, as the token
// will expire and the members that it names may all be replaced.
type Resolver struct {
	// Client has no token if the cluster is known by its endpoints. The resolver
	// then only remembers.
	Client Client
	// PeerTLS is for asking members at their peer URLs.
	PeerTLS  upstream.TLS
	Memory   Memory
	Upstream *upstream.Upstream
	// Hosted returns the peer URL of a member of the cluster in this process, or "".
	// It is asked when nothing is remembered and the token cannot be read.
	Hosted func() string
	// Found is given the URLs whenever the proxy needs others than it has.
	Found func(clientURLs []string)
	Log   *zap.Logger
}

// Run resolves until ctx ends.
func (r Resolver) Run(ctx context.Context) {
	stored, unread := r.recall(ctx)
	if unread != nil {
		r.Log.Error("cannot read the remembered members", zap.Error(unread))
	}
	known, given, logged := stored, stored.ClientURLs, ""
	if r.Found(given); r.Client.Token != "" && len(given) == 0 {
		r.Log.Info("waiting for the token's members to form their cluster")
	}
	for wait := time.Duration(0); wake.Sleep(ctx, wait); {
		if unread != nil && len(known.ClientURLs) == 0 {
			// The storage may be back, and the token gone for good.
			stored, unread = r.recall(ctx)
			known = stored
		}
		var err error
		// Until it is given a token's members, the upstream may still be on the
		// cluster of an earlier config.
		if r.Upstream.Fault() == nil && (r.Client.Token == "" || len(given) > 0) {
			known = r.observe(known)
		} else if known, err = r.ask(ctx, known); !slices.Equal(known.ClientURLs, given) {
			given = known.ClientURLs
			r.Found(given)
		}
		if err == nil && (!slices.Equal(known.ClientURLs, stored.ClientURLs) || !slices.Equal(known.PeerURLs, stored.PeerURLs)) {
			if err = r.remember(ctx, known); err == nil {
				stored = known
			}
		}
		if err == nil {
			wait, logged = resolveInterval, ""
			continue
		}
		if wait = min(wait+resolveInterval/2, maxResolveInterval); ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			r.Log.Warn("looking for the cluster's members", zap.Error(err))
		}
	}
}

func (r Resolver) recall(ctx context.Context) (known remembered, err error) {
	data, err := r.Memory.Load(ctx)
	if errors.Is(err, fs.ErrNotExist) {
		return known, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &known)
	}
	if err == nil && known.Format != memoryFormat {
		err = fmt.Errorf("they have format %d, and this release knows only %d", known.Format, memoryFormat)
	}
	if err != nil {
		return remembered{}, err
	}
	return known, nil
}

func (r Resolver) remember(ctx context.Context, known remembered) error {
	known.Format = memoryFormat
	data, err := json.Marshal(known)
	if err != nil {
		return err
	}
	return r.Memory.Store(ctx, data)
}

func (m *remembered) add(clientURLs, peerURLs []string) {
	m.ClientURLs, m.PeerURLs = append(m.ClientURLs, clientURLs...), append(m.PeerURLs, peerURLs...)
	slices.Sort(m.ClientURLs)
	slices.Sort(m.PeerURLs)
}

// observe returns the cluster's own member list, if that has been read.
func (r Resolver) observe(known remembered) remembered {
	var listed remembered
	for _, m := range r.Upstream.Members() {
		listed.add(m.ClientURLs, m.PeerURLs)
	}
	if len(listed.ClientURLs) == 0 {
		return known
	}
	return listed
}

// ask gets the client URLs from any member that answers at its peer URL. The
// registry is needed only until one has.
func (r Resolver) ask(ctx context.Context, known remembered) (remembered, error) {
	if r.Client.Token == "" {
		return known, nil
	}
	peerURLs := known.PeerURLs
	if len(peerURLs) == 0 {
		members, err := r.Client.Await(ctx, nil)
		if err == nil {
			peerURLs = members.URLs()
		} else if own := r.Hosted(); own != "" {
			peerURLs = []string{own}
		} else {
			return known, err
		}
	}
	err := errors.New("no member has published a client URL yet")
	for _, url := range peerURLs {
		members, failed := upstream.AskPeer(ctx, url, r.PeerTLS)
		if failed != nil {
			err = failed
		}
		var listed remembered
		for _, m := range members {
			listed.add(m.ClientURLs, m.PeerURLs)
		}
		if len(listed.ClientURLs) > 0 {
			return listed, nil
		}
	}
	return known, err
}

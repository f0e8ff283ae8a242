package discovery

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const memoryFormat = 1

// A Memory keeps one value across restarts. Load returns fs.ErrNotExist if there
// is none.
type Memory interface {
	Load(context.Context) ([]byte, error)
	Store(context.Context, []byte) error
}

// remembered is the members as they were last seen. Its exported fields are the
// stored format of Resolver.Memory.
type remembered struct {
	Format     int      `json:"format"`
	ClientURLs []string `json:"client_urls"`
	PeerURLs   []string `json:"peer_urls"`

	// listing has an entry for each of ClientURLs.
	listing upstream.Listing
}

// rememberedIDs is the stored format of Resolver.IDs.
type rememberedIDs struct {
	Format int              `json:"format"`
	IDs    upstream.Listing `json:"ids"`
}

func (m *remembered) add(id uint64, clientURLs, peerURLs []string) {
	m.ClientURLs, m.PeerURLs = append(m.ClientURLs, clientURLs...), append(m.PeerURLs, peerURLs...)
	slices.Sort(m.ClientURLs)
	slices.Sort(m.PeerURLs)
	if m.listing == nil {
		m.listing = upstream.Listing{}
	}
	m.listing.Add(id, clientURLs)
}

// ids returns those that are known of the members that have client URLs, each once.
func (m remembered) ids() []uint64 {
	ids := slices.Concat(slices.Collect(maps.Values(m.listing))...)
	slices.Sort(ids)
	return slices.Compact(ids)
}

func (m remembered) equal(other remembered) bool {
	return m.listing.Equal(other.listing) && slices.Equal(m.PeerURLs, other.PeerURLs)
}

func (r Resolver) recall(ctx context.Context) (remembered, error) {
	var known remembered
	var whose rememberedIDs
	if err := errors.Join(load(ctx, r.Memory, &known, &known.Format), load(ctx, r.IDs, &whose, &whose.Format)); err != nil {
		return remembered{}, err
	}
	known.listing = upstream.Listing{}
	for _, url := range known.ClientURLs {
		known.listing[url] = whose.IDs[url]
	}
	return known, nil
}

func (r Resolver) remember(ctx context.Context, known remembered) error {
	known.Format = memoryFormat
	urls, _ := json.Marshal(known) // Strings and numbers cannot fail.
	ids, _ := json.Marshal(rememberedIDs{memoryFormat, known.listing})
	// The IDs go first, so that no new URL is stored without its own.
	if err := r.IDs.Store(ctx, ids); err != nil {
		return err
	}
	return r.Memory.Store(ctx, urls)
}

// load leaves value as it is if nothing is stored. format points into value.
func load[T remembered | rememberedIDs](ctx context.Context, from Memory, value *T, format *int) error {
	data, err := from.Load(ctx)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = json.Unmarshal(data, value)
	}
	if err == nil && *format != memoryFormat {
		err = fmt.Errorf("they have format %d, and this release knows only %d", *format, memoryFormat)
	}
	return err
}

package member

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"go.etcd.io/bbolt"
	bbolterrors "go.etcd.io/bbolt/errors"
	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	"go.etcd.io/etcd/pkg/v3/ioutil"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// stateFile is beside etcd's own "member" directory, whose format is etcd's.
	stateFile  = "caddy-etcd.json"
	lockFile   = "caddy-etcd.lock"
	socketFile = "client.sock"
	format     = 1
)

// State is what a data directory holds apart from etcd's data.
type State struct {
	Format int `json:"format"`
	// Awaited is a digest of a token that the node has seen with a slot free, and so before its
	// cluster had formed.
	Awaited string `json:"awaited,omitempty"`
	// Discovered is a digest of the token at whose slots the node has had its
	// chance. InitialCluster is the members that it is to start with, until it has.
	Discovered     string `json:"discovered,omitempty"`
	InitialCluster string `json:"initial_cluster,omitempty"`
	// ClusterID and MemberID are those of the member that last started here.
	ClusterID uint64 `json:"cluster_id,omitempty,string"`
	MemberID  uint64 `json:"member_id,omitempty,string"`
	// ClusterQuota is the quota of the cluster that the node last set out to join, negative for none.
	ClusterQuota int64 `json:"cluster_quota,omitempty,string"`
}

// A Dir is a data directory that this process has to itself.
type Dir struct {
	path string
	lock *fileutil.LockedFile
	// State is as it was read, or last saved.
	State State
}

// OpenDir creates the directory if need be. It refuses one that is in use, for
// which etcd would wait forever.
func OpenDir(path string) (*Dir, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, fmt.Errorf("data_dir: %w", err)
	}
	lock, err := fileutil.TryLockFile(filepath.Join(path, lockFile), os.O_WRONLY|os.O_CREATE, fileutil.PrivateFileMode)
	if errors.Is(err, fileutil.ErrLocked) {
		return nil, fmt.Errorf("data_dir %s is in use by another member", path)
	} else if err != nil {
		return nil, fmt.Errorf("data_dir: %w", err)
	}
	d := &Dir{path: path, lock: lock}
	if d.databaseIsOpen() {
		return nil, errors.Join(fmt.Errorf("data_dir %s is in use by an etcd, or by a member that failed; stop that process", path), d.Close())
	}
	if err := d.load(); err != nil {
		return nil, errors.Join(fmt.Errorf("data_dir %s: %w", path, err), d.Close())
	}
	return d, nil
}

// databaseIsOpen leaves any other trouble with the file for etcd to report.
func (d *Dir) databaseIsOpen() bool {
	db, err := bbolt.Open(datadir.ToBackendFileName(d.path), 0, &bbolt.Options{ReadOnly: true, Timeout: time.Millisecond})
	if err == nil {
		_ = db.Close()
	}
	return errors.Is(err, bbolterrors.ErrTimeout)
}

func (d *Dir) load() error {
	data, err := os.ReadFile(filepath.Join(d.path, stateFile))
	if errors.Is(err, fs.ErrNotExist) {
		return d.Save()
	}
	if err == nil {
		err = json.Unmarshal(data, &d.State)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", stateFile, err)
	}
	if d.State.Format != format {
		return fmt.Errorf("it has format %d, and this release knows only %d; use the release that wrote it", d.State.Format, format)
	}
	return nil
}

// Save replaces the stored state in one step.
func (d *Dir) Save() error {
	d.State.Format = format
	data, _ := json.Marshal(d.State) // Strings and numbers cannot fail.
	path := filepath.Join(d.path, stateFile)
	if err := ioutil.WriteAndSyncFile(path+".new", data, fileutil.PrivateFileMode); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// defaultQuota is never below the cluster's, as the first member to reach its quota stops all writes.
func (d *Dir) defaultQuota() int64 {
	if d.State.ClusterQuota < 0 {
		return d.State.ClusterQuota
	}
	return max(usualQuota, d.State.ClusterQuota)
}

// Socket is where a member that runs here listens, if the path is short enough.
func (d *Dir) Socket() upstream.Endpoint {
	return upstream.Endpoint{Network: "unix", Address: filepath.Join(d.path, socketFile)}
}

// HasData reports whether a member has started here.
func (d *Dir) HasData() bool { return wal.Exist(datadir.ToWALDir(d.path)) }

// SetAside moves the member's data out of the way, and returns where it is.
func (d *Dir) SetAside() (string, error) {
	aside := filepath.Join(d.path, fmt.Sprintf("removed-%x-%s", d.State.MemberID, time.Now().UTC().Format("20060102T150405Z")))
	return aside, os.Rename(datadir.ToMemberDir(d.path), aside)
}

// Close lets another process have the directory.
func (d *Dir) Close() error { return d.lock.Close() }

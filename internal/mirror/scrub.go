package mirror

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/server/v3/storage/schema"

	"github.com/caddyetcd/caddy-etcd/internal/descriptors"
)

// A snapshot is all of a member's file, with its users' password hashes. Deleting those is not
// enough, because bbolt only marks their pages as free, and other free pages may hold older ones.
//
// So a snapshot goes into a file that has no name, of which a process that is killed leaves
// nothing. There, all but mvcc's data is deleted. The file then moves to the store's with zeros in
// place of its free pages. It does so from the end, and is truncated as it goes, so that the two
// together take little more disk than one.

// movedPages is how many pages move at a time.
const movedPages = 1024

// A rawFile is a bbolt file that may hold secrets.
type rawFile struct {
	*os.File
	// forBolt is a second handle, as bbolt closes the one that it is given.
	forBolt *os.File
}

func (s *scratch) rawPath() string { return filepath.Join(s.dir, "raw.db") }

// openRaw opens the file at rawPath, which is created if need be, and takes its name away.
func (s *scratch) openRaw() (*rawFile, error) {
	file, err := openFile(s.rawPath(), os.O_RDWR|os.O_CREATE)
	if err != nil {
		return nil, err
	}
	forBolt, err := openFile(s.rawPath(), os.O_RDWR)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	_ = os.Remove(s.rawPath()) // Windows refuses this while the file is open, so discard does it again.
	return &rawFile{file, forBolt}, nil
}

func openFile(path string, flag int) (*os.File, error) {
	return descriptors.Open(func() (*os.File, error) { return os.OpenFile(path, flag, 0o600) })
}

func (r *rawFile) discard() {
	_ = r.forBolt.Close()
	_ = r.Close()
	_ = os.Remove(r.Name())
}

// fillFrom makes the store's file from a raw one, which it empties.
func (s *Store) fillFrom(raw *rawFile) error {
	return s.guard(func() error {
		pages, err := raw.prune()
		if err == nil {
			err = raw.moveTo(s.scratch.file(), pages)
		}
		if err != nil {
			return s.poison(err)
		}
		return nil
	})
}

// scrubFile treats the store's own file as a raw one. It is for a store whose backend is not open.
func (s *Store) scrubFile() error {
	if err := os.Rename(s.scratch.file(), s.scratch.rawPath()); err != nil {
		return err
	}
	raw, err := s.scratch.openRaw()
	if err != nil {
		return err
	}
	defer raw.discard()
	return s.fillFrom(raw)
}

// A pageMap describes the pages of a bbolt file.
type pageMap struct {
	pageSize int
	// free has an entry for each page.
	free []bool
}

// prune deletes all that the mirror has no use for.
func (r *rawFile) prune() (pageMap, error) {
	// The commit writes the list of free pages, so the backend need not search for them again.
	db, err := bolt.Open(r.Name(), 0o600, &bolt.Options{
		OpenFile:     func(string, int, os.FileMode) (*os.File, error) { return r.forBolt, nil },
		FreelistType: bolt.FreelistMapType,
		NoSync:       true,
		NoGrowSync:   true,
	})
	if err != nil {
		return pageMap{}, err
	}
	pages := pageMap{pageSize: db.Info().PageSize}
	err = db.Update(func(tx *bolt.Tx) error { return errors.Join(deleteOtherBuckets(tx), deleteEmptyRows(tx)) })
	if err == nil {
		err = db.View(pages.read)
	}
	return pages, errors.Join(err, db.Close())
}

func deleteOtherBuckets(tx *bolt.Tx) error {
	var others [][]byte
	err := tx.ForEach(func(name []byte, _ *bolt.Bucket) error {
		if !bytes.Equal(name, schema.Key.Name()) && !bytes.Equal(name, schema.Meta.Name()) {
			others = append(others, bytes.Clone(name))
		}
		return nil
	})
	for _, name := range others {
		err = errors.Join(err, tx.DeleteBucket(name))
	}
	return err
}

// deleteEmptyRows deletes what "etcdutl snapshot restore --bump-revision" writes to raise the
// revision. mvcc would take such a row for a put of the empty key, which no client can read. The
// revision stays raised, because the restore also marks it as compacted.
func deleteEmptyRows(tx *bolt.Tx) error {
	rows := tx.Bucket(schema.Key.Name())
	if rows == nil {
		return errors.New("the file has no bucket of keys")
	}
	var empty [][]byte
	err := rows.ForEach(func(at, row []byte) error {
		if len(row) == 0 {
			empty = append(empty, bytes.Clone(at))
		}
		return nil
	})
	for _, at := range empty {
		err = errors.Join(err, rows.Delete(at))
	}
	return err
}

func (m *pageMap) read(tx *bolt.Tx) error {
	m.free = make([]bool, tx.Size()/int64(m.pageSize))
	for id := range m.free {
		page, err := tx.Page(id)
		if err != nil {
			return err
		}
		m.free[id] = page.Type == "free"
	}
	return nil
}

func (r *rawFile) moveTo(path string, pages pageMap) (err error) {
	file, err := openFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()

	buf := make([]byte, min(movedPages, len(pages.free))*pages.pageSize)
	for i, free := range slices.Backward(slices.Collect(slices.Chunk(pages.free, movedPages))) {
		part, offset := buf[:len(free)*pages.pageSize], int64(i)*int64(len(buf))
		if _, err := r.ReadAt(part, offset); err != nil {
			return err
		}
		if err := r.Truncate(offset); err != nil {
			return err
		}
		for page, isFree := range free {
			if isFree {
				clear(part[page*pages.pageSize:][:pages.pageSize])
			}
		}
		if _, err := file.WriteAt(part, offset); err != nil {
			return err
		}
	}
	return nil
}

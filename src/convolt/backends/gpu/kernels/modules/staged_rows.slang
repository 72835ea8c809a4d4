// Brings rows of any type into shared memory as f16, where matrix units load their fragments.
module staged_rows;

import product;
import rows;
import tile_memory;

// Stores what the loader has fetched, in rows `pitch` apart from `first`.
[ForceInline]
public void stageRows<let HEIGHT : int, let OCTETS : int>(RowLoader<HEIGHT, OCTETS, THREADS> loader, int first, int pitch, int format)
{
    [ForceUnroll] for (int i = 0; i < loader.LOADS; i++)
        tiles[first + loader.slot(i).x * pitch + loader.slot(i).y] = loader.loaded[i].halves(format);
}
